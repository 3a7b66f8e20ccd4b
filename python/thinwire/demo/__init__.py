"""The model and the text of ``thinwire demo``. The examples use them too."""
