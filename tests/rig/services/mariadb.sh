#!/bin/bash
# In the tools chroot: MariaDB on loopback, with empty databases. On SQLite,
# nova's services lock each other out.
set -eu
data=/cache/run/mariadb
mariadb-install-db --no-defaults --datadir=$data --user=root --force \
    --skip-test-db --auth-root-authentication-method=normal
printf 'CREATE DATABASE %s;\n' nova nova_api nova_cell0 placement \
    > $data/init.sql
exec mariadbd --no-defaults --datadir=$data --user=root \
    --bind-address=127.0.0.1 --port=23306 --socket=$data/socket \
    --init-file=$data/init.sql --character-set-server=utf8 \
    --innodb-flush-log-at-trx-commit=0
