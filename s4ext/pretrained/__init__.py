"""Reads other projects' weights and files: AutoFormer's, timm's and Hugging Face's."""
