import array

import numpy as np
from sensor_msgs.msg import PointCloud2, PointField


def create_cloud_xyz32(header, points):
    cloud = PointCloud2(header=header, height=1, width=len(points), point_step=12, row_step=12 * len(points))
    cloud.fields = [
        PointField(name=name, offset=4 * k, datatype=PointField.FLOAT32, count=1) for k, name in enumerate("xyz")
    ]
    cloud.data = array.array("B", np.asarray(points, "<f4").tobytes())
    return cloud
