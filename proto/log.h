/* proto/log.h: one-line messages on standard error. Safe from any thread once set up. */
#ifndef LKS_PROTO_LOG_H
#define LKS_PROTO_LOG_H

typedef enum { LKS_LOG_ERROR, LKS_LOG_WARN, LKS_LOG_INFO, LKS_LOG_DEBUG } lks_log_level;

/* program is borrowed for the life of the process. Messages above `most` are dropped. */
void lks_log_setup(const char *program, lks_log_level most);
/* Control characters in the arguments are blanked, so text from a request cannot forge a line. */
void lks_log(lks_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
