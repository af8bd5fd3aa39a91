"""The Reverse Text task."""
