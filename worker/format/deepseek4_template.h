/* worker/format/deepseek4_template.h: the text of deepseek4.jinja, which the build embeds. */
#ifndef LKS_WORKER_FORMAT_DEEPSEEK4_TEMPLATE_H
#define LKS_WORKER_FORMAT_DEEPSEEK4_TEMPLATE_H

extern const char lks_deepseek4_template[];

#endif
