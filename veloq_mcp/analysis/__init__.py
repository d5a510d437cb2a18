"""The verbs, one to a file. They know the store's schema, but no vendor and no MCP."""
