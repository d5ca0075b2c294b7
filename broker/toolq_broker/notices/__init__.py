"""The few events that a person should hear of. They have a log of their own, which a busy fleet doesn't flush."""
