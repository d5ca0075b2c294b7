"""Search by meaning: the embedding model, the vectors of tools and skills, and the answers to queries."""
