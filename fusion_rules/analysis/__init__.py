"""Recognises what a piece of the program computes, however it was written."""
