"""Writing a run's crops in the formats that trainers read. Nothing here imports Beam."""
