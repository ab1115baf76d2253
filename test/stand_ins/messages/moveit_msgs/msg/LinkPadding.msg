string link_name
float64 padding
