"""All uses of TensorFlow's private names, and what is known of the graphs that it builds."""
