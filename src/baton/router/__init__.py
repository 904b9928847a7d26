"""The frontend's sequences: who holds each one, and who takes it next."""
