"""What tells where a norm comes from: `validate`, `explain`, `blame` and incidents."""
