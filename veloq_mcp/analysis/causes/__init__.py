"""From evidence to causes: steps, the ledger of a GPU's time, and triage."""
