"""What the buffers share. Nothing here is part of DeepEP's API, unless `deep_ep` exports it."""
