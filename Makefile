# Each target does its own set-up, into .venv. A sourced ROS 2 is used if there is one, and ROS from PyPI if not.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends
PIP := python -m pip install --quiet
SITE_PACKAGES = "$$(python -c 'import site; print(site.getsitepackages()[0])')"
CMAKE_OPTIONS := -DCMAKE_PREFIX_PATH="$(VENV)" -DCMAKE_INSTALL_PREFIX="$(VENV)" -DBUILD_TESTING=OFF -Wno-dev \
	-DPython3_EXECUTABLE="$(VENV)/bin/python" $(if $(ROS_DISTRO),,-DCMAKE_PROJECT_INCLUDE="$(CURDIR)/cmake/pypi_ros.cmake")
install_messages = cmake -S $(1) -B .venv/build/$(2) $(CMAKE_OPTIONS) $(3) > .venv/$(2).log \
	&& cmake --build .venv/build/$(2) --parallel 2 --target install >> .venv/$(2).log

export PATH := $(VENV)/bin:$(PATH)
export AMENT_PREFIX_PATH := $(VENV)$(if $(ROS_DISTRO),:$(AMENT_PREFIX_PATH))
export LD_LIBRARY_PATH := $(VENV)/lib$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))

.PHONY: demo test lint
demo: .venv/messages.done
	.venv/bin/python -m waldo_ros.ros.demo out

# PCD files need Open3D, as does the independent scorer that ours is checked against.
test: .venv/messages.done .venv/open3d.done
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/python.done
	.venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/mypy && .venv/bin/lint-imports --no-cache

.venv/python.done: pyproject.toml requirements/dev.txt
	test -x .venv/bin/python || $(PYTHON) -m venv $(if $(ROS_DISTRO),--system-site-packages) .venv
	touch .venv/COLCON_IGNORE
	.venv/bin/$(PIP) -r requirements/dev.txt -e '.[training,step]'
	touch $@

.venv/ros.done: requirements/ros.txt $(wildcard test/stand_ins/messages/*/msg/*) | .venv/python.done
	command -v c++ > /dev/null || ($(APT) g++)
ifndef ROS_DISTRO
	.venv/bin/$(PIP) -r requirements/ros.txt
	for package in tf2_msgs vision_msgs object_recognition_msgs octomap_msgs moveit_msgs; do \
		$(call install_messages,test/stand_ins/messages/$$package,$$package) || exit 1; \
	done
	echo "$(CURDIR)/test/stand_ins" > $(SITE_PACKAGES)/waldo_stand_ins.pth
endif
	touch $@

# The messages' egg-info would make pip take them for an old install of the package, and delete them.
.venv/messages.done: .venv/python.done .venv/ros.done CMakeLists.txt $(wildcard msg/* srv/* action/* launch/*.py config/* scripts/*)
	$(call install_messages,.,waldo_ros,-DWALDO_INSTALL_SOURCES=OFF)
	rm -rf $(SITE_PACKAGES)/waldo_ros-*.egg-info
	touch $@

.venv/open3d.done: | .venv/python.done
	.venv/bin/$(PIP) open3d
	.venv/bin/python -c 'import open3d' 2> /dev/null || ($(APT) libgl1 libegl1 libgomp1 libusb-1.0-0 libgfortran5)
	touch $@
