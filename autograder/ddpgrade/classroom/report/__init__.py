"""`ddpgrade report`: a page of the class's scores and most common mistakes."""
