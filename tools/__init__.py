"""The `./dev` command. It runs before anything is installed, on the standard library."""
