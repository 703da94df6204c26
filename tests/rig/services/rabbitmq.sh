#!/bin/bash
# In the tools chroot: RabbitMQ, with every listener on loopback.
set -eu
export HOME=/cache/run/rabbitmq
mkdir "$HOME"
echo 'listeners.tcp.1 = 127.0.0.1:25673' > "$HOME/rabbitmq.conf"

export ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=24369
epmd &

export RABBITMQ_CONFIG_FILE=$HOME/rabbitmq.conf
export RABBITMQ_ENABLED_PLUGINS_FILE=$HOME/plugins
export RABBITMQ_MNESIA_BASE=$HOME/mnesia
export RABBITMQ_LOGS=-
export RABBITMQ_NODENAME=rig@localhost
export RABBITMQ_DIST_PORT=25674
# One scheduler that never spins: the emulated host needs the processor.
export RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+S 1 +sbwt none -start_epmd false
    -kernel inet_dist_use_interface {127,0,0,1}'
/usr/lib/rabbitmq/bin/rabbitmq-server
