"""Whatever runs a cohort's shares. `interface` says what a kind of worker must do."""
