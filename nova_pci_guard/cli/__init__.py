"""The operator's command. Nova takes seconds to import, so it comes late."""
