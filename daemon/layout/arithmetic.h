/* daemon/layout/arithmetic.h: each layer has one arithmetic, whichever worker computes it. A drafter may
 * have any, since its guesses decide no bit of a reply. */
#ifndef LKS_DAEMON_LAYOUT_ARITHMETIC_H
#define LKS_DAEMON_LAYOUT_ARITHMETIC_H

#include "daemon/layout/demand.h"

bool lks_same_arithmetic(const lks_device_message *a, const lks_device_message *b);
/* Workers are tied if they hold the same layer, if one automatic split spans them, or through others that
 * are. Chooses for `portable` all that are tied to an unlike device, which --math tensor cannot serve. The
 * flags show that of unlike back ends; the rest shows once the demand's devices have answered. */
bool lks_choose_portable(const lks_demand *demand, lks_worker_set *portable, lks_error *err);
/* Refuses tied workers whose arithmetics differ even so. */
bool lks_arithmetic_check(const lks_demand *demand, lks_error *err);
/* Names all that decides the bits of a page, beside its tokens. `content` is the hash of the model's files.
 */
lks_digest lks_arithmetic_identity(const lks_demand *demand, const lks_layout *layout, lks_digest content);

#endif
