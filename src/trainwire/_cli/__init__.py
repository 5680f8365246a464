"""The `trainwire` command. Each subcommand imports what it needs only when it runs, so help is instant."""
