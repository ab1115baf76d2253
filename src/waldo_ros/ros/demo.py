"""Send a generated scene through the running node, and compare the poses on TF with the truth."""

import sys
from pathlib import Path

from waldo_ros.demo import FIRST_RUN_MESSAGE, DemoDetection, report_pose_errors, write_demo_scene
from waldo_ros.estimator import Estimator
from waldo_ros.ros.harness import start_node


def main(output_directory: Path) -> None:
    print(FIRST_RUN_MESSAGE, flush=True)
    scene, output_directory = write_demo_scene(output_directory)
    models = Estimator(scene.meshes).objects
    print("Starting the node.", flush=True)
    with start_node(meshes=[str(path) for path in scene.meshes]) as harness:
        harness.connect_camera(messages := harness.create_messages(scene.frame))
        result, tf_poses = harness.publish_and_wait(messages)
    detections = [
        DemoDetection(instance.name, tf_poses[instance.child_frame_id], instance.confidence, instance.visible_fraction)
        for instance in result.objects
    ]
    report_pose_errors(scene, detections, models, output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
