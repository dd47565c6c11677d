"""The command line. Each command is a `Command`: it reads its flags, calls the library and prints."""
