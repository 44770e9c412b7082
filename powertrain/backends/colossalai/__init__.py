"""ColossalAI."""
