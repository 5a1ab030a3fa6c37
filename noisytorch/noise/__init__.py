"""Noise laws, their random draws, and the stages that apply them to a tensor."""
