"""The program that rules look at, and what is known about its equations and constants."""
