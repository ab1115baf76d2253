std_msgs/Header header
bool binary
string id
float64 resolution
int8[] data
