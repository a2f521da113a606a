"""What is saved: the archive and its migrations, and the folder of a run."""
