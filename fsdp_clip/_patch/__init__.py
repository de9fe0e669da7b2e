"""For code that the user cannot edit: `patch`, the audit, and the command that applies them."""
