"""What every other package stands on: argument checks, compiling, cores and progress bars."""
