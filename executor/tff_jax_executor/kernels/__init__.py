"""From a stage to an XLA executable, and from columns to its arguments."""
