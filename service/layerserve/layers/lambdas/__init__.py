"""The Lambda layer. It lowers the program that `formats/keras/lambdas` translates from bytecode to op nodes."""
