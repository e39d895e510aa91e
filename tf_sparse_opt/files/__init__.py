"""Files that appear whole or not at all, on any file system that `tf.io.gfile` reaches."""
