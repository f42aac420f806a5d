"""`rayfl check`: tries the user's method for the faults that give a wrong number and no error."""
