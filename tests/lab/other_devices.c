/*
 * A preload that gives Soft-RoCE the ways of other devices, as their drivers' sources have them:
 *
 *   irdma  has no shared receive queues, and reads a send's first element even if it counts none
 *   hfi1   grants no inline data, whatever is asked for
 *
 * With AS_IWARP set, every device also claims to be iWARP. With WITHOUT_UD set, none has UD queue pairs.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#define REAL(name) ((__typeof__(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	if (request->sg_list)
		(void)*(volatile uint32_t *)&request->sg_list->length;
	/* hfi1 would read the buffer later, when it may hold another message. */
	if (request->send_flags & IBV_SEND_INLINE)
		abort();
	return real_post_send(qp, request, refused);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
	struct ibv_qp *qp;

	if (attributes->qp_type == IBV_QPT_UD && getenv("WITHOUT_UD")) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	qp = REAL(ibv_create_qp)(domain, attributes);
	attributes->cap.max_inline_data = 0;
	if (domain->context->ops.post_send != post_send) {
		real_post_send = domain->context->ops.post_send;
		domain->context->ops.post_send = post_send;
	}
	return qp;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attributes)
{
	errno = EOPNOTSUPP;
	return NULL;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int status = REAL(ibv_query_device)(context, attributes);

	attributes->max_srq = attributes->max_srq_wr = attributes->max_srq_sge = 0;
	return status;
}

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = REAL(ibv_get_device_list)(count);

	for (struct ibv_device **device = list; getenv("AS_IWARP") && list && *device; device++)
		(*device)->transport_type = IBV_TRANSPORT_IWARP;
	return list;
}
