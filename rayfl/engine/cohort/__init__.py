"""The cohort engine: many clients' models as one, with a leading client dimension on every tensor."""
