"""What every reset shares: guards, the lock, the journal, deadlines and verification."""
