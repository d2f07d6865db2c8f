"""Reading what runs have left in their folders. Nothing here writes, locks or imports torch."""
