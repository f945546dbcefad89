"""Recurrent layers, embedding bags and mixtures of experts."""
