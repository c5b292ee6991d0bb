"""The `./dev` command. It runs before anything is installed, so it imports only the stdlib."""
