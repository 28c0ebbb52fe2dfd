"""The subcommands of `ampcheck`, one to a file. None imports torch until it runs."""
