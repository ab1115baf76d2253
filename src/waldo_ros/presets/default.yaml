# The defaults of waldo_ros.config.Config, unchanged.
