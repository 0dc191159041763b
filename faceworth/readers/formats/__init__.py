"""One module for each input format. Each defines a `Reader`, which `readers.registry` lists."""
