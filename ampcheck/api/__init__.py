"""From what was asked for to its verdicts, with no pytest. Every front end goes through here."""
