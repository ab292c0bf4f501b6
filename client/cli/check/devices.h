/* client/cli/check/devices.h: compares the machine's devices with each other, under `portable` math. */
#ifndef LKS_CLIENT_CLI_CHECK_DEVICES_H
#define LKS_CLIENT_CLI_CHECK_DEVICES_H

#include "client/cli/check/report.h"

/* After the prover's own paths: it replaces the daemon many times. */
bool lks_compare_devices(lks_prover *prover, lks_report *report, lks_error *err);

#endif
