#!/bin/sh
# Takes the place of enroot's 98-nvidia.sh and 99-mellanox.sh.
exec gpushim --gpushim-enroot
