"""Options, job descriptors, stage results, Arrow schemas, run.json and errors."""
