"""The contracts that methods are written against, and the vocabulary that every layer shares."""
