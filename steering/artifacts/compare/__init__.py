"""Do two artifacts steer alike?"""
