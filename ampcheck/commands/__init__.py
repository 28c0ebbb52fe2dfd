"""The subcommands of `ampcheck`, one in each file. None of them imports torch until it runs."""
