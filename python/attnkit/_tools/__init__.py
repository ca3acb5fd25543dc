"""The `attnkit` command and its subcommands."""
