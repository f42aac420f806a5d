"""The two stages of training, the rounds and personalization, independent of where their tasks execute."""
